"""Runs the follower so that the machine's load cannot change what it does, and with the constants that a test names."""

import json
import os

from tuner.views.trackers import follower, sending

if __name__ == "__main__":
    os.nice = lambda _: 0  # or it would starve beside the tests that run at the same time
    follower.POLL_SECONDS = 0.5
    sending.SendingTracker.send_seconds = 1
    vars(sending).update(ANSWER_SECONDS=200, STALL_SECONDS=200)
    vars(sending).update(json.loads(os.environ.get("SENDING_CONSTANTS", "{}")))
    follower.main()
