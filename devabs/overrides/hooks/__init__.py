"""The hooks. Each method is a hook's specification, and its body is the hook's default.

An implementation may take any subset of the arguments, by name, and gets ``self`` as ``ops``. Streams and events are
whatever objects the backend likes. ``DeviceOpOverrides`` inherits these classes, which gives its callers their types.
"""
