"""Speed and accuracy, measured beside our peers. Run each as `python -m benchmarks.NAME`."""
