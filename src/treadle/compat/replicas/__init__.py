"""The replicas of a custom loop under `strategy.run`, and the operations that combine their values."""
