"""The bundle, its check, the one shot and the reveal."""
