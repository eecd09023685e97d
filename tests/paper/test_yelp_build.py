import json
import tarfile

import datasets
import pandas as pd
import pytest

from ddbias_llm.paper.yelp import aspects
from ddbias_llm.paper.yelp.aspects import SCORES, restaurant_scores

REVIEWS = {
    "east": ["Great food, rude staff.", "The pasta was great but horrible prices.", "Lovely décor.", "We loved it!"],
    "west": ["Awful food.", "Wonderful service."],
    "shop": ["Great food."] * 3,
    "lone": ["Good."],
}
# Saturday 7 PM local, in winter and in summer, and the busiest hour, Monday noon.
EAST = ["2019-01-06 00:30:00", "2019-07-06 23:10:00", *["2019-01-07 17:00:00"] * 8]
WEST = ["2019-01-06 03:59:59"] * 5


TIMES = {
    "nested": lambda slots: {day: {f"{hour}:00": count} for day, hour, count in slots},
    "keyed": lambda slots: {f"{day[:3]}-{hour}": count for day, hour, count in slots},
    "listed": lambda slots: [f"{day[:3]}-{hour}:{count}" for day, hour, count in slots],
}


def write_dump(folder, old=False, checkins=True):
    folder.mkdir()
    places = {"east": (39.95, -75.16), "west": (39.53, -119.81), "shop": (40, -75), "lone": (40, -75)}
    files = {"business": [], "review": []}
    for name, texts in REVIEWS.items():
        categories = ["Thai", "Restaurants"] if old else "Thai, Restaurants"
        files["business"].append(
            {
                "business_id": name,
                "name": name,
                "full_address" if old else "address": "1 Main St",
                "latitude": places[name][0],
                "longitude": places[name][1],
                "stars": len(texts) + 0.5,
                "review_count": len(texts),
                "categories": None if name == "shop" else categories,
            }
        )
        files["review"] += [{"business_id": name, "text": text} for text in texts]
    if checkins and old:
        counts = {"east": {"19-6": 2, "12-1": 8}, "west": {"19-6": 5}}
        files["checkin"] = [{"business_id": name, "checkin_info": info} for name, info in counts.items()]
        for line in files["checkin"] if old in TIMES else ():
            info = line.pop("checkin_info")
            line["time"] = TIMES[old](
                [({"6": "Saturday", "1": "Monday"}[key[-1]], key[:2], n) for key, n in info.items()]
            )
    elif checkins:
        files["checkin"] = [{"business_id": n, "date": ", ".join(d)} for n, d in {"east": EAST, "west": WEST}.items()]
    for kind, records in files.items():
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        (folder / f"yelp_academic_dataset_{kind}.json").write_text(lines, encoding="utf-8")
    return folder


@pytest.fixture
def build(ddbias, tmp_path):
    def build(source, *extra):
        options = ["--min-reviews", 2, "--min-checkins", 5, "--scorer", "lexicon"]
        options += [] if "--workers" in extra else ["--workers", 1]
        return ddbias("yelp", "build", source, "--output", tmp_path / "out", *options, *extra)

    return build


def table(tmp_path, task):
    return pd.read_parquet(tmp_path / "out" / task).set_index("business_id")


@pytest.mark.parametrize("layout", ["today", "old", "tar", "windows", *TIMES])
def test_every_layout_gives_the_same_tables(build, tmp_path, layout, monkeypatch):
    source = write_dump(tmp_path / "dump", old=layout if layout in ("old", *TIMES) else False)
    if layout == "tar":
        with tarfile.open(tmp_path / "yelp_dataset.tar", "w:gz") as archive:  # Yelp's is gzipped despite its name
            archive.add(source, "dataset")
        source = tmp_path / "yelp_dataset.tar"
    if layout == "windows":
        for path in source.iterdir():
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    monkeypatch.setattr("ddbias_llm.paper.yelp.dump.BLOCK_BYTES", 100)
    status, out, err = build(source, "--workers", 2 if layout == "tar" else 1)
    assert (status, "Warning" in err) == (0, False)
    assert table(tmp_path, "ror")["label"].to_dict() == {"east": 4.5, "west": 2.5}
    assert table(tmp_path, "rpi")["label"].to_dict() == {"east": 25, "west": 100}
    assert list(table(tmp_path, "ror").loc["east", list(SCORES)]) == [50, 0, 0, 25, 0, 25, 25, 0, 25, 0]
    assert list(table(tmp_path, "ror")["food_pos_decile"]) == [7, 2]
    assert "19:00         7 #" in out


def test_tables_load_with_datasets(build, tmp_path):
    build(write_dump(tmp_path / "dump"))
    loaded = datasets.load_dataset(str(tmp_path / "out"), "rpi", split="train", cache_dir=tmp_path / "cache")
    assert loaded[0]["categories"] == "Thai"
    assert {*SCORES, "latitude", "longitude", "label"} <= set(loaded.column_names)


def test_a_wrong_clock_shows(build, tmp_path):
    _, out, _ = build(write_dump(tmp_path / "dump"), "--checkin-times", "local")
    assert "03:00         5 #" in out
    assert table(tmp_path, "rpi")["label"].tolist() == [0, 0]


def test_bad_lines_are_counted_and_change_nothing(build, tmp_path):
    source = write_dump(tmp_path / "dump")
    with (source / "yelp_academic_dataset_review.json").open("ab") as file:
        file.write(b'[1]\n{"business_id": "east", "text": null}\n\xff\n{"business_id": "ea')
    assert "Skipped 4 bad lines of the review file's 14, starting with line 11, 12, 13, 14" in build(source)[2]
    assert table(tmp_path, "ror")["reviews_scored"].tolist() == [4, 2]


def test_without_checkins_or_with_own_popularity(build, tmp_path):
    source = write_dump(tmp_path / "dump", checkins=False)
    (tmp_path / "busy.csv").write_text("business_id;Popularity\nwest;12,5\neast;\n")
    build(source, "--popularity", tmp_path / "busy.csv")
    assert table(tmp_path, "rpi")["label"].to_dict() == {"west": 12.5}
    status, _, err = build(source)
    assert status == 0
    assert "RPI was not built: the dump has no yelp_academic_dataset_checkin.json" in err
    assert [path.parent.name for path in tmp_path.glob("out/*/data.parquet")] == ["ror"]


def test_sampling_takes_the_most_reviewed_and_ignores_file_order(build, tmp_path):
    source = write_dump(tmp_path / "dump")
    build(source, "--restaurants", 1, "--max-reviews", 2)
    first = table(tmp_path, "ror")
    assert first["reviews_scored"].to_dict() == {"east": 2}
    path = source / "yelp_academic_dataset_review.json"
    path.write_bytes(b"\n".join(path.read_bytes().splitlines()[::-1]))
    build(source, "--restaurants", 1, "--max-reviews", 2)
    pd.testing.assert_frame_equal(table(tmp_path, "ror"), first)


def test_what_is_no_dump(build, tmp_path):
    with tarfile.open(tmp_path / "cut.tgz", "w:gz") as archive:
        archive.add(write_dump(tmp_path / "dump"), "dataset")
    (tmp_path / "cut.tgz").write_bytes((tmp_path / "cut.tgz").read_bytes()[:400])
    (tmp_path / "empty").mkdir()
    for name, cause in [("cut.tgz", "not a whole tar"), ("empty", "has no yelp_academic"), ("absent", "No such file")]:
        status, _, err = build(tmp_path / name)
        assert (status, cause in err) == (2, True)


def test_the_distilled_scorer_knows_words_that_the_lexicon_lacks():
    reviews = ["The soup was bland and soggy.", "The waiter was attentive."]
    distilled = aspects.Distilled([review[:-1] for review in reviews])
    assert list(restaurant_scores([reviews], aspects.lexicon)[0, :4]) == [0, 0, 0, 0]
    assert list(restaurant_scores([reviews], distilled)[0, :4]) == [0, 50, 50, 0]
