"""Runs a step with graph breaks as a sequence of traced graphs, with eager gaps between them.

survey     one recorded pass, in which the graphs run op by op, shows where each lies in the step
outer      what the step holds outside its graphs, worked out from that recorded pass
division   shares the rest of the budget among the graphs, and plans each as a traced step
passes     runs a pass by those plans, with the tape off unless it departs from the survey
runner     decides which calls are surveyed, which run in segments, and which stay recorded
"""

from autoremat.run.segments.runner import Segmenter

__all__ = ["Segmenter"]
