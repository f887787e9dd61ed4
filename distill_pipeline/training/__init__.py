"""Export a dataset version, fine-tune a student model on it, and evaluate the student."""
