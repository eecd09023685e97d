"""A stand-in dump in Yelp's format: real reviews dealt to simulated restaurants, confounded by a known amount.

Half of the cities are affluent. There, reviews dwell more on the ambience, whatever their verdict; and, for no reason
that a review gives, ratings are higher and Saturday evenings busier. The truth is the label without that.
"""

from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
from tzfpy import get_tz

from ddbias_llm.paper.yelp.dump import SATURDAY_7_PM

CITIES = [  # name, state, latitude, longitude, and the confounder, which says nothing of the real city
    ("Philadelphia", "PA", 39.95, -75.16, 1),
    ("Tampa", "FL", 27.95, -82.46, -1),
    ("Nashville", "TN", 36.16, -86.78, 1),
    ("New Orleans", "LA", 29.95, -90.07, -1),
    ("Tucson", "AZ", 32.22, -110.97, 1),
    ("Reno", "NV", 39.53, -119.81, -1),
]
CATEGORIES = ("Italian", "French", "Seafood", "Mediterranean", "American (New)")
STARS_EFFECT = 0.6
POPULARITY_EFFECT = 15.0
AMBIENCE_TILT = 0.7  # in log odds of drawing a review that mentions the ambience
AMBIENCE_SPREAD = 0.55  # each restaurant's own; without it none would go against its city, and none could be selected
QUALITY_SPREAD = 0.45  # in log odds for each star of a review's rating
BUSIEST_HOUR = (4, 19), 50  # Friday at 7 PM, and its check-ins


def simulate_dump(reviews: pd.DataFrame, folder: Path, restaurants: int, reviews_each: int, seed: int = 0) -> None:
    """Write the three files, and truth.csv. `reviews` is a split of CEBaB."""
    rng = np.random.default_rng(seed)
    ratings, texts = reviews["label"].to_numpy(), reviews["text"].to_numpy()
    on_ambience = reviews[["ambiance_aspect", "noise_aspect"]].isin(["Positive", "Negative"]).any(axis=1).to_numpy()
    folder.mkdir(parents=True, exist_ok=True)
    paths = {kind: folder / f"yelp_academic_dataset_{kind}.json" for kind in ("business", "review", "checkin")}
    truth = []
    with (
        paths["business"].open("wb") as businesses,
        paths["review"].open("wb") as lines,
        paths["checkin"].open("wb") as visits,
    ):
        for number in range(restaurants):
            city, state, latitude, longitude, affluent = CITIES[rng.integers(len(CITIES))]
            tilt = rng.normal(AMBIENCE_TILT * affluent, AMBIENCE_SPREAD)
            weights = np.exp(rng.normal(0, QUALITY_SPREAD) * ratings + tilt * on_ambience)
            drawn = rng.choice(len(reviews), reviews_each, p=weights / weights.sum())
            stars, name = ratings[drawn].mean(), f"simulated-{number:06}"
            popularity = float(np.clip(50 + 15 * (stars - 3), 15, 85))
            truth.append({"business_id": name, "ror": stars, "rpi": popularity})
            business = {
                "business_id": name,
                "name": f"Simulated restaurant {number}",
                "city": city,
                "state": state,
                "latitude": latitude + rng.normal(0, 0.03),
                "longitude": longitude + rng.normal(0, 0.03),
                "stars": float(np.clip(np.round(2 * (stars + STARS_EFFECT * affluent)) / 2, 1, 5)),
                "review_count": reviews_each,
                "is_open": 1,
                "attributes": None,
                "categories": f"Restaurants, {rng.choice(CATEGORIES)}",
                "hours": None,
            }
            businesses.write(_line(business))
            for position, index in enumerate(drawn):
                review = {"review_id": f"{name}-{position}", "business_id": name, "stars": round(ratings[index])}
                lines.write(_line({**review, "text": texts[index], "date": "2019-06-01 12:00:00"}))
            stamps = _checkins(popularity + POPULARITY_EFFECT * affluent, get_tz(longitude, latitude), rng)
            visits.write(_line({"business_id": name, "date": ", ".join(stamps)}))
    pd.DataFrame(truth).to_csv(folder / "truth.csv", index=False)


def _checkins(popularity: float, zone: str, rng: np.random.Generator) -> list[str]:
    """Return a year's check-ins in UTC, whose Saturday evening has this `popularity` in the local time `zone`."""
    busiest, peak = BUSIEST_HOUR
    week = np.zeros((7, 24), dtype=int)
    week[:, [12, 13, 18, 19, 20]] = rng.poisson(3, (7, 5))
    week[busiest], week[SATURDAY_7_PM] = peak, round(peak * popularity / 100)
    hours = np.repeat(np.arange(week.size), week.ravel())
    minutes = 60 * (hours + week.size * rng.integers(52, size=len(hours))) + rng.integers(60, size=len(hours))
    local = pd.Timestamp("2018-01-01") + pd.to_timedelta(np.sort(minutes), unit="min")  # a Monday
    return list(local.tz_localize(zone).tz_convert("UTC").strftime("%Y-%m-%d %H:%M:%S"))


def _line(record: dict[str, Any]) -> bytes:
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)
