"""Each tree's own copy of the workspace, and the tools that change it."""
