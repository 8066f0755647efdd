"""A generation for `async for`."""

import asyncio
from collections.abc import AsyncIterator

from ._native import Generation
from ._values import Piece


async def pieces(generation: Generation) -> AsyncIterator[Piece]:
    """Leaving the loop, or cancelling its task, stops the generation."""
    try:
        while (piece := await asyncio.to_thread(next, generation, None)) is not None:
            yield piece
    finally:
        generation.close()
