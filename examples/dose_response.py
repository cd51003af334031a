"""A simulated screen: a long table of 60 compounds, a third of them inactive, to one row each."""

import numpy as np
import pandas as pd

import jaxlsq as lsq

rng = np.random.default_rng(0)
doses = np.r_[0, np.geomspace(0.01, 100, 9)].repeat(3)
tables = []
for i in range(60):
    effect, ec50 = 90 * (i % 3 > 0), 10 ** rng.uniform(-1, 1)
    response = 100 - effect * doses / (ec50 + doses) + rng.normal(0, 4, doses.size)
    tables.append(pd.DataFrame({"compound": f"C{i:02}", "dose": doses, "response": response}))
table = pd.concat(tables, ignore_index=True).sample(frac=0.95, random_state=0)

screen = lsq.fit_groups(lsq.models.hill, table, x="dose", y="response", by="compound")
print(screen.summary())

frame = screen.to_frame()
active = frame[frame["f_pvalue"] < 0.05 / len(frame)]
print(f"\n{len(active)} compounds differ from a flat line. The most potent:")
print(active.nsmallest(5, "ec50")[["compound", "ec50", "ec50_low", "ec50_high", "n_obs"]])
screen["C01"].plot()[0].figure.savefig("dose_response.png")
