"""Record agent runs on a teacher model and publish them as a versioned training dataset."""
