"""The looped model that runs expectation maximisation (EM), one step to a loop."""
