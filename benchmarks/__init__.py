"""Speed and quality, each as a ratio to a peer in the same run. docs/performance.md has the method."""
