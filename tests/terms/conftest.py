import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def rows():
    rng, n = np.random.default_rng(0), 600
    data = pd.DataFrame(rng.random((n, 3)), columns=["u", "v", "z"])
    data = data.assign(hour=rng.integers(0, 24, n), x=rng.normal(size=n), w=rng.uniform(1, 2, n))
    data["g"], data["site"] = rng.choice(["a", "it's", "c"], n), rng.integers(0, 20, n)
    eta = 2 * np.sin(5 * data.u) * np.cos(4 * data.v) + np.cos(data.hour * np.pi / 12)
    eta += np.maximum(data.x, 0) + rng.normal(0, 0.5, 20)[data.site]
    return data.assign(
        y=1 * (rng.logistic(size=n) < eta),
        level=eta + rng.normal(size=n),
        time=rng.exponential(np.exp(-eta)),
        gappy=data.x.where(rng.random(n) > 0.3),
        kind=data.g.where(rng.random(n) > 0.2),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(n) * 30, "h"),
    )
