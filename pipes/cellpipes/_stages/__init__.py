"""What all stages share, and the stages that belong to no larger feature."""
