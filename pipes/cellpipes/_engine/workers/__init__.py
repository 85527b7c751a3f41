"""Worker processes, and the messages that they exchange with the training process."""
