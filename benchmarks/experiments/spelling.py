"""Scores as the results print them."""


def every_seed(scores):
    each = [number(score) for score in scores]
    if len(each) == 1:
        return ""
    return f"{each[0]} on all {len(each)}" if len(set(each)) == 1 else ", ".join(each)


def number(x):
    return f"{x:.0f}" if abs(x) >= 1_000 else f"{round(float(x), 2):z.4g}"
