"""From each method's predictions, one for each clean set, to the table of errors."""

from collections.abc import Mapping

import pandas as pd

REFERENCE = "fine-tuned model"
NORMAL_QUANTILE = 1.96  # for 95% intervals


def summarise(predictions: Mapping[str, pd.DataFrame], targets: Mapping[str, pd.Series]) -> pd.DataFrame:
    """Return a row for each method and target.

    A method's predictions are a table [test restaurants, clean sets], which is empty where the restaurant is in the
    set. Each restaurant's error is averaged over the other sets, so all methods are scored on the same restaurants.

    The columns are the mean absolute `error`, the `margin` of its 95% interval over the restaurants, its `ratio` to the
    fine-tuned model's error, the standard deviation of that ratio over the clean sets (`spread`), and their number.
    """
    records = []
    for method, predicted in predictions.items():
        for name, target in targets.items():
            errors = _absolute_errors(predicted, target)
            reference = _absolute_errors(predictions[REFERENCE], target).iloc[:, 0]
            by_restaurant = errors.mean(axis=1)
            ratio_by_set = errors.sum() / errors.notna().mul(reference, axis=0).sum()
            records.append(
                {
                    "method": method,
                    "against": name,
                    "error": by_restaurant.mean(),
                    "margin": NORMAL_QUANTILE * by_restaurant.sem(),
                    "ratio": by_restaurant.mean() / reference.mean(),
                    "spread": ratio_by_set.std(),
                    "sets": predicted.shape[1],
                }
            )
    return pd.DataFrame(records)


def as_cells(results: pd.DataFrame, digits: int) -> pd.DataFrame:
    """Lay the results out for printing: a column of errors for each target, and then the ratio on the first target."""
    errors = [f"{row.error:.{digits}f} ± {row.margin:.{digits}f}" for row in results.itertuples()]
    cells = results.assign(cell=errors).set_index(["method", "against"])["cell"].unstack(sort=False)
    first = results.drop_duplicates("method").set_index("method")
    cells["÷ fine-tuned"] = first["ratio"].map("{:.2f}".format)
    cells["spread"] = [f"{row.spread:.2f} over {row.sets} sets" if row.sets > 1 else "" for row in first.itertuples()]
    return cells


def _absolute_errors(predicted: pd.DataFrame, target: pd.Series) -> pd.DataFrame:
    shared = predicted.index.intersection(target.index)
    return predicted.loc[shared].sub(target[shared], axis=0).abs()
