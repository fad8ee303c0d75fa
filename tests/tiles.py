"""Back ends with tiles so small that small inputs take many of them. Pass one as `implementation=`."""

from jlogp._backends.xla import Xla, plan


def tiny(rows=4, columns=8, platform=plan.CPU):
    budget = platform._replace(
        rows=(rows, rows),
        tile=rows * columns,
        array_block=0,
        wide_block=0,
        kept_block=0,
        gathered=0,
        function_block=0,
        gradient_rows=None,
        few_rows=0,
        lanes=1,
    )
    return Xla(budget, is_fixed=True)


TINY = {"implementation": tiny()}
