# %% [markdown]
# # Break the construction
#
# A small transformer counts the rows in its prompt. Here you damage it in three ways. Before each
# cell runs, predict what the damage will do. The answers are at the end.
#
# Run this file as a script, or open it as a notebook in VS Code or with Jupytext.

# %%
import numpy as np

import refbn
from refbn import nn

net = refbn.load_network("sprinkler")
net.graph

# %% [markdown]
# The question is P(wet | sprinkler = no, rain = yes). Block 1 erases every variable that is not a
# parent of `wet`. Block 2 attends to the rows whose parents agree with the query's, and averages
# their values of `wet`. Move the slider, and watch the bars.

# %%
model, rows = refbn.construct(net.graph), refbn.sample(net, 200, rng=0)
given = {"cloudy": "no", "sprinkler": "no", "rain": "yes"}
refbn.explain(model, rows, target="wet", given=given, truth=net, name="sprinkler")

# %%
table = {name: np.array(states) for name, states in refbn.to_columns(net.graph, rows).items()}
is_wet = table["wet"] == "yes"
agrees = {name: table[name] == state for name, state in given.items()}
matches = agrees["sprinkler"] & agrees["rain"]


def p_wet(model):
    return model.predict(rows, given, "wet")[0, 0]


def dense(name):
    return nn.named_arrays(model.weights)[name].toarray()


print(f"transformer {p_wet(model):.4f}, counting {is_wet[matches].mean():.4f}")

# %% [markdown]
# **Exercise 1.** Set the sharpness to 0, so that every row gets the same score. Which count does
# the model give now? Write it with `is_wet` and `agrees`.

# %%
blunt = refbn.construct(net.graph, sharpness=0.0)
print(f"{p_wet(blunt):.4f}")

# %% [markdown]
# **Exercise 2.** Stop block 1 from erasing anything. Which rows get the attention now? Is the
# answer wrong, or only noisier?

# %%
down = dense("blocks.0.feed_forward.down.weight")
down[:, model.slices["values"]] = 0
forgetful = model.with_weights({"blocks.0.feed_forward.down.weight": down})
print(f"{p_wet(forgetful):.4f}")

# %% [markdown]
# **Exercise 3.** Entries 4 and 5 of the stream hold `rain`. Zero their rows of block 2's query
# matrix. Which conditional probability does the model estimate now?

# %%
query = dense("blocks.1.attention.query.weight")
query[4:6] = 0
blind = model.with_weights({"blocks.1.attention.query.weight": query})
refbn.trace(blind, rows[:12], given, "wet")

# %% [markdown]
# ## Answers
#
# **Answer 1.** Equal scores give equal weights, so it is the share of all rows that are wet.

# %%
assert np.isclose(p_wet(blunt), is_wet.mean())

# %% [markdown]
# **Answer 2.** `cloudy` is left in the stream, so a row must agree on it too. Given its parents,
# `wet` does not depend on `cloudy`. The estimate aims at the same number, from far fewer rows.

# %%
fewer = matches & agrees["cloudy"]
assert np.isclose(p_wet(forgetful), is_wet[fewer].mean())
print(f"{fewer.sum()} rows in place of {matches.sum()}")

# %% [markdown]
# **Answer 3.** Agreement on `rain` earns nothing, so it is P(wet | sprinkler = no). That is another
# quantity, and more rows would not mend it.

# %%
assert np.isclose(p_wet(blind), is_wet[agrees["sprinkler"]].mean())
assert abs(p_wet(blind) - p_wet(model)) > 0.2
