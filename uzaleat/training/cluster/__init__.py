"""One run on several machines, through MPI.

Rank 0 is an ordinary run, which alone has the data and the model file. The others hold a copy of the model, and do as
it orders. They keep nothing that a checkpoint lacks, so a run resumes with any number of them.
"""
