"""Looking at a report or the labelling page in a browser, which the fixture `page` opens."""

PATIENCE = 30_000  # milliseconds, on a busy machine
READING = 300  # milliseconds for which a rater looks at a new row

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


class Rater:
    """Someone at the labelling page. The page's clock stands still, so keys come at once unless the rater pauses."""

    def __init__(self, tab, link, name="rater 1"):
        self.tab = tab
        tab.set_default_timeout(PATIENCE)
        tab.clock.install(time=0)
        tab.clock.pause_at(3600)
        tab.goto(link)
        tab.get_by_label("Your name").fill(name)
        self.press("Enter")

    def wait(self):
        self.tab.wait_for_selector("body[aria-busy=false]")

    def pause(self, milliseconds=READING):
        self.wait()
        self.tab.clock.run_for(milliseconds)
        self.wait()

    def press(self, *keys):
        """Press some keys in one go, and then pause. Returns the status."""
        for key in keys:
            self.tab.keyboard.press(key)
        self.pause()
        return self.reads("#status")

    def click(self, name):
        self.tab.get_by_role("button", name=name).last.click()
        self.pause()
        return self.reads("#status")

    def reload(self):
        self.tab.reload()
        self.pause()

    def reads(self, selector):
        return self.tab.text_content(selector)
