"""Runs a step with graph breaks as a sequence of traced graphs, with eager gaps between them.

survey     one recorded pass, in which the graphs run op by op, shows where each lies
outer      what the step holds outside its graphs, cut from the tape's problem
division   shares the rest of the budget among the graphs, and plans each as a traced step
passes     runs a pass by that division, with the tape off unless it meets a surprise
runner     decides which calls are surveyed, which run in segments, and which stay recorded
"""

from autoremat.run.segments.runner import Segmenter

__all__ = ["Segmenter"]
