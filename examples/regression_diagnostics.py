"""From a flawed regression, through its diagnostics, to one that can be defended.

The house prices are simulated: price grows as area**1.5, its noise is proportional, and three
prices were typed with an extra zero.
"""

import numpy as np
import pandas as pd

import jaxlsq as lsq

rng = np.random.default_rng(3)
n = 200
houses = pd.DataFrame(
    {"area": rng.uniform(30, 250, n), "district": rng.choice(["centre", "hills", "port"], n)}
)
premium = houses["district"].map({"centre": 0.0, "hills": -0.2, "port": -0.4})
houses["price"] = 0.3 * houses["area"] ** 1.5 * np.exp(premium + rng.normal(0, 0.12, n))
houses.loc[[20, 75, 140], "price"] *= 10

print("1. The obvious model is bent by a few rows.\n")
first = lsq.ols("price ~ area + C(district)", houses)
print(first.diagnostics())

print("\n2. A robust fit sets them aside, which uncovers what they were hiding.\n")
second = lsq.robust("price ~ area + C(district)", houses)
print(second.diagnostics())
second.plot("diagnostics")[0, 0].figure.savefig("diagnostics_before.png")

print("\n3. Logarithms mend both the curve and the uneven noise.\n")
third = lsq.robust("log(price) ~ log(area) + C(district)", houses)
print(third.summary(), third.diagnostics(), sep="\n\n")
third.plot("diagnostics")[0, 0].figure.savefig("diagnostics_after.png")

low, high = third.conf_int()["log(area)"]
print(f"\nThe exponent is between {low:.3f} and {high:.3f}; the simulation used 1.5.")
