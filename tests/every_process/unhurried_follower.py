"""Runs the follower so that it writes no report during a test's search. Other tests are about that report."""

from tuner.views.trackers import follower

if __name__ == "__main__":
    follower.REPORT_SECONDS = 600
    follower.main()
