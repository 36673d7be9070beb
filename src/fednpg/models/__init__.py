"""Networks: functions from a tree of weights and some inputs to outputs."""
