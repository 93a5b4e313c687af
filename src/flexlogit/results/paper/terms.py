"""Tests of whole terms."""

import numpy as np
import pandas as pd
from scipy import special

from flexlogit.engine.algebra import invert
from flexlogit.inference.derived import Derived, JointTest
from flexlogit.results.paper.effects import Members


def coefficients(members: Members) -> Derived:
    return Derived.pooled([Derived.of(m.estimates, m._coefficient_contrasts()[0]) for m in members])


def pooled_test(df: np.ndarray, p_values: np.ndarray) -> JointTest:
    """From the p-values of a test that is not Wald's, through the chi-squares that have them.

    Several are combined by the D2 rule of Li, Meng, Raghunathan and Rubin (1991).
    """
    size, count = max(float(np.mean(df)), 1.0), len(p_values)
    squares = special.chdtri(size, np.clip(p_values, 1e-300, 1.0))
    if count == 1 or not np.ptp(squares) > 1e-9:
        return JointTest(float(squares.mean()), size, np.inf, float(np.mean(p_values)))
    increase = (1 + 1 / count) * np.var(np.sqrt(squares), ddof=1)
    f = max(squares.mean() / size - (count + 1) / (count - 1) * increase, 0.0) / (1 + increase)
    rest = size ** (-3 / count) * (count - 1) * (1 + 1 / increase) ** 2
    return JointTest(float(f * size), size, float(rest), float(special.fdtrc(size, rest, f)))


def tests(members: Members) -> pd.DataFrame:
    """Type II: a term is tested as if the interactions that contain it were absent, so that no
    result depends on the baselines or on where a number's zero lies.
    """
    lead, found = members[0], coefficients(members)
    encoding, table = lead.encoding, lead.coefficients
    owners = {
        name: block.term for name, block in zip(encoding.names, encoding.column_blocks, strict=True)
    }
    variables: dict[str, set[int]] = {}
    for block in (each for each in encoding.blocks if each.variables):
        variables.setdefault(block.term, set()).update(block.variables)
    terms = np.array([owners.get(name, "") for name in table.index.get_level_values(-1)])
    parts = np.arange(len(table)) * lead._parts // max(len(table), 1)
    labels = [*variables, *(each.label for each in lead._terms), *lead._own_tests()]
    rows, is_known = [], table["std_error"].notna().to_numpy()
    for part in range(lead._parts):
        for term, own in variables.items():
            above = [name for name, each in variables.items() if each > own]
            places, higher = (
                np.flatnonzero(np.isin(terms, names) & (parts == part)) for names in ([term], above)
            )
            test = _given(found, places, higher[is_known[higher]], lead.is_sandwich)
            if not is_known[places].all():
                test = JointTest(np.nan, places.size, np.nan, np.nan)
            elif places.size == 1 and not above and len(members) == 1:
                row = table.iloc[places[0]]  # Which allows for any threshold's being estimated.
                test = test._replace(
                    statistic=(row.iloc[0] / row.iloc[1]) ** 2, p_value=row.iloc[4]
                )
            rows.append(test)
        count = len(lead._terms)
        others = [
            [(each.edf, each.p_value) for each in model.summaries[part * count :][:count]]
            + list(model._own_tests().values())
            for model in members
        ]
        rows += [pooled_test(*np.array(each).T) for each in zip(*others, strict=True)]
    table = pd.DataFrame(rows, lead._index(labels), JointTest._fields, dtype=float)
    return table.assign(statistic=np.nan, p_value=np.nan) if lead.is_shrunk else table


def _given(found: Derived, places: np.ndarray, higher: np.ndarray, is_sandwich: bool) -> JointTest:
    if not higher.size:
        return found[places].joint_test(is_sandwich)
    both = found[np.append(places, higher)]
    across, own = np.split(both.covariance[:, places.size :], [places.size])
    adjusted = both.mapped(np.hstack([np.eye(places.size), -across @ invert(own)]))
    return adjusted.joint_test(is_sandwich, found[higher].joint_test(False))
