"""The sources of work: training, final evaluations, confirmation, and the winner's model and checks."""
