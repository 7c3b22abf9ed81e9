"""What a command is given: its folders and config files, its parsers' values, and the variables of W&B and MLflow."""
