"""From a Python function down to programs of launches. The one home of Dynamo's and Inductor's private API."""
