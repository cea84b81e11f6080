"""A source to start with: each text file that you save in `posts/` is one post."""

from pathlib import Path

from mcp.server import MCPServer

server = MCPServer("pasted posts")


@server.tool()
def latest_posts(count: int = 20) -> list[dict[str, str | float]]:
    """The newest posts, oldest first."""
    files = sorted(Path("posts").glob("*.txt"), key=lambda file: file.stat().st_mtime)
    return [
        {"id": file.stem, "time": file.stat().st_mtime, "text": file.read_text("utf-8-sig")}
        for file in files[-count:]
    ]


if __name__ == "__main__":
    server.run()
