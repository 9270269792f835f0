"""Noticing that a saved API response is only one page of many."""

from extractor.readers.values import Fields, dig

MORE_PAGES = "this is one page of a longer list; save the other pages too, and read them together"


def has_more_pages(response: Fields) -> bool:
    if (stated := response.get("has_more", dig(response, "meta", "has_more"))) is not None:
        return stated is True
    if "end_of_stream" in response:
        return response["end_of_stream"] is False
    page = dig(response, "meta", "page")
    pages = dig(response, "meta", "totalPages")
    if isinstance(page, int) and isinstance(pages, int):
        return page < pages
    links = (("next_page",), ("pages", "next"), ("cursors", "next"), ("meta", "cursor"), ("links", "next"))
    return any(dig(response, *path) for path in links)
