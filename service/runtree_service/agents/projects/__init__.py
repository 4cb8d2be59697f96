"""Claude Code projects and plugins: where their parts are, their skills and their MCP servers."""
