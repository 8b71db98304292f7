"""Runs each experiment here, or those named. Figures and numbers go to experiments/results."""

from experiments import paper, runner

if __name__ == "__main__":
    runner.main(paper)
