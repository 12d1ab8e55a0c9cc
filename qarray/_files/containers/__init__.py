"""Files and folders, apart from what their tensors mean."""
