"""A comparison's figures, at the size at which a paper prints them.

`results` has those of the final scores, which cover all groups. `training` has those over the steps, for one
group. `style` is the look that they share.
"""
