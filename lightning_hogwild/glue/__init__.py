"""The strategy, and what it takes to let Lightning's loops run at each worker's own pace."""
