"""The eager API: devices, streams and events, over the hooks."""
