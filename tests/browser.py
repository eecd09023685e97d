"""Looking at a report in a browser, which the fixture `page` opens."""

HOSTILE = "<script>document.title = 'run'</script><img src=http://127.0.0.1:9/x> {{ 7 * 7 }} " + "w" * 150
VIEWS = [("screen", 340), ("print", 688), ("screen", 1280)]  # a phone, A4 within its margins, and a desktop

# On a screen, what lies in a box that scrolls by itself may be wider than the window.
SPILLING = """isScreen => [...document.querySelectorAll('html, body *')].filter(element => {
    const box = element.getBoundingClientRect();
    const isCut = element.matches('html, th, td') && element.scrollWidth > element.clientWidth + 1;
    const scrolls = isScreen && element.matches('.scrolls *');
    return isCut || (!scrolls && (box.left < 0 || box.right > innerWidth));
}).map(element => element.outerHTML.slice(0, 100))"""


def open_all(page):
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")


def spilling(page):
    """Open everything, and list the elements that are too wide in any view."""
    open_all(page)
    found = []
    for media, width in VIEWS:
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        found += [(width, element) for element in page.evaluate(SPILLING, media == "screen")]
    return found
