"""The table against SPDK: `rows` describes it, `sides` sets it up and `verdicts` judges it."""
