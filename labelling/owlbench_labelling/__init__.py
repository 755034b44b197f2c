"""Detection over files and directories of unlabelled images, and its outputs."""
