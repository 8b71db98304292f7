"""Runs each experiment here, or those named. Figures and numbers go to experiments/results."""

from experiments import runner, standard

if __name__ == "__main__":
    runner.main(standard)
