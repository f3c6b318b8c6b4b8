"""The stages of a job, each of which keeps its results in the work folder and continues from them.

`commands/quantize.py` calls them in this order:

    prepare      request.py, prepare.py, source.py, choices.py, job.py, preflight.py
    calibrate    calibration.py
    measure      stages.py
    price        planning.py
    allocate     choosing.py
    round        stages.py
    write        writing.py
    check        output.py, record.py
"""
