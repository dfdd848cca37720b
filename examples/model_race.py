"""Three forecasting models side by side, compared on the last two years, and the best one chosen.

    towpath run examples/model_race.py

The series is the monthly change in CO2 at Mauna Loa, 1958 to 2001 (Keeling and Whorf, Scripps
Institution of Oceanography), which comes with statsmodels. Two things go wrong, and neither is
staged. Multiplicative smoothing cannot take negative values, so its fallback steps in. The search
for a SARIMA model would take hours, so it is killed at its time-out, and the race goes on.
"""

import warnings
from itertools import product

import numpy as np
from statsmodels.datasets import co2
from statsmodels.tsa.ar_model import AutoReg
from statsmodels.tsa.holtwinters import ExponentialSmoothing
from statsmodels.tsa.statespace.sarimax import SARIMAX

from towpath import DAG

MONTHS_HELD_OUT, SEASON = 24, 12

flow = DAG(name="model_race", succeeded_when=lambda result: "choose" in result)


@flow.task
def series() -> np.ndarray:
    monthly = co2.load().data["co2"].resample("MS").mean().interpolate()
    return np.diff(monthly.to_numpy())


@flow.task
def training(series: np.ndarray) -> np.ndarray:
    return series[:-MONTHS_HELD_OUT]


@flow.task(timeout="1m")
def autoregression(training: np.ndarray) -> dict:
    fit = AutoReg(training, lags=2 * SEASON).fit()
    return {"model": "AR(24)", "forecast": fit.forecast(MONTHS_HELD_OUT)}


def smoothing(training: np.ndarray, seasonal: str) -> dict:
    fit = ExponentialSmoothing(training, seasonal=seasonal, seasonal_periods=SEASON).fit()
    return {"model": f"{seasonal} Holt-Winters", "forecast": fit.forecast(MONTHS_HELD_OUT)}


@flow.task(timeout="1m", fallback=lambda training: smoothing(training, "additive"))
def holt_winters(training: np.ndarray) -> dict:
    return smoothing(training, "multiplicative")


# A thread could not be stopped, and would keep a core busy for as long as the program runs.
@flow.task(isolate="process", timeout="5s", optional=True)
def sarima(training: np.ndarray) -> dict:
    def fitted(p: int, q: int, seasonal_p: int, seasonal_q: int):
        model = SARIMAX(
            training, order=(p, 0, q), seasonal_order=(seasonal_p, 1, seasonal_q, SEASON)
        )
        with warnings.catch_warnings(action="ignore"):
            return model.fit(disp=False)

    fits = (fitted(*orders) for orders in product(range(8), range(8), range(4), range(4)))
    best = min(fits, key=lambda fit: fit.aic)
    return {"model": "SARIMA", "forecast": best.forecast(MONTHS_HELD_OUT)}


@flow.task
def compare(series: np.ndarray, autoregression, holt_winters, sarima) -> dict[str, float]:
    """The mean absolute error of each model that has finished, in ppm a month."""
    finished = filter(None, (autoregression, holt_winters, sarima))
    truth = series[-MONTHS_HELD_OUT:]
    return {it["model"]: round(float(np.abs(it["forecast"] - truth).mean()), 3) for it in finished}


@flow.task
def choose(compare: dict[str, float]) -> dict:
    return {"best": min(compare, key=compare.get), "errors": compare}
