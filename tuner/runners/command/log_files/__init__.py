"""Follows the TensorBoard, CSV and JSON Lines files that a running command writes."""
