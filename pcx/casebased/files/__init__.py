"""Building models from files: checkpoints of pcx and of other tools, and configs."""
