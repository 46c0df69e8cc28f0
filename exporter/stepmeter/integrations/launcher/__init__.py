"""What `stepmeter run` starts inside each Python process. None of it is public.

startup/, bootstrap     the sitecustomize module, and the wait for torch to be imported
session                 chooses who meters: the script's own Meter, a framework's callback, or the loop
frameworks              adds the callbacks to trainers
loop                    turns what a hand-written loop does into steps, pauses and parts
calls, updates          see its module calls and its optimizers, and `compiling` keeps them from dynamo
feeds, tally, reporter  find its model and its tokens, and tell the Meter
"""
