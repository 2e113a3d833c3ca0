"""Text for calibration, training and evaluation: the user's, or the model's own."""
