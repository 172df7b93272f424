"""Takes a graph and its guards from Dynamo. A warm start imports only the modules here that do not import Dynamo."""
