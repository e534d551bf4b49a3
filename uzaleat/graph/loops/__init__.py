"""Recurrences, from `scan` to a plan's loop.

scan      traces a step on one token's shapes, and `lifting` gives that step a first axis of rows
lanes     lays the segments side by side, a row for each lane, so that one turn of the loop serves them all
loop      is the op that repeats a body; all that the next turn does not wait for is hoisted out of it
planning  turns a body that is only elementwise into one kernel, and any other into repeated instructions
"""
