"""The forms that programs are made of, in themes. Each program uses a few of the themes.

In a form, `{name}` is a hole, filled by the method of that name in `expressions.Holes`. The first
array in a form is its subject, which `{it}` repeats and which later holes are made to fit.
`<p|q>` is a choice of words, in which `&lt;`, `&gt;` and `&bar;` stand for those three characters.

NumPy wraps an index by subtracting in a loop that no signal stops. So a form that wraps keeps its
indices small, and gives none to an empty array.
"""


def _forms(**themes: str) -> dict[str, list[str]]:
    return {
        theme: [line.strip() for line in text.strip().splitlines()]
        for theme, text in themes.items()
    }


_UNARY = (
    "<negative|positive|abs|fabs|sign|square|reciprocal|sqrt|conj|floor|ceil|trunc|rint|isnan|isinf"
    "|isfinite|signbit|logical_not|invert|real|imag|round|nan_to_num|bitwise_count|spacing>"
)
_BINARY = (
    "<add|subtract|multiply|divide|floor_divide|remainder|fmod|minimum|maximum|fmin|fmax|copysign"
    "|heaviside|nextafter|logical_and|logical_or|logical_xor|bitwise_and|gcd|lcm|less|equal>"
)
_EXACT = "<add|subtract|multiply|minimum|maximum>"
_ORDERED = (
    "<subtract|divide|floor_divide|remainder|fmod|copysign|heaviside|lcm|left_shift|not_equal>"
)
_COMPARE = "<==|!=|&lt;|&lt;=|&gt;|&gt;=>"

ARRAYS = _forms(
    arithmetic=f"""
        ({{array}} <+|-|*|/> {{operand}})
        ({{array}} <+|-|*> {{operand}})
        ({{array}} <+|-|*> {{alike}})
        ({{scalar}} <+|-|*|/> {{array}})
        (-{{array}})
        abs({{array}})
        np.where({{array}} {_COMPARE} {{operand}}, {{operand}}, {{operand}})
    """,
    ufuncs=f"""
        np.{_UNARY}({{array}})
        np.{_BINARY}({{array}}, {{operand}})
        np.{_EXACT}({{array}}, {{operand}}, dtype={{dtype}})
        ({{array}} {_COMPARE} {{operand}})
        ({{array}} <//|%> {{operand}})
        ({{scalar}} <//|%> {{array}})
        ({{array}} ** <2|3|0|1|-1|0.5|2.0|-2>)
        np.clip({{array}}, <{{operand}}|None|-1>, {{operand}})
        {{array}}.astype({{dtype}})
        {{array}}.astype({{dtype}}, copy=False)
        np.<asarray|array|ascontiguousarray|asfortranarray>({{array}}<|, dtype={{dtype}}>)
        np.round({{array}}, <1|2|-1>)
        np.isclose({{array}}, {{operand}})
        np.divmod({{array}}, {{operand}})[<0|1>]
        np.<modf|frexp>({{array}})[<0|1>]
        np.ldexp({{array}}, {{integer}})
        np.isin({{array}}, <[0, 1]|[1.0, 2.5]|{{short}}[:3]>)
        np.select([{{array}} > 1, {{mask}}], [{{alike}}, {{operand}}], <0|1>)
    """,
    bits="""
        ({integers} <&|&bar;|^|//|%|*|+> {operand})
        ({integers} <&lt;&lt;|&gt;&gt;> <{operand}|{small}|31|64>)
        ({integers} <&|^|//|%|*> <3|7|255|256|-5|1000003>)
        (~{integers})
        {array}.view(np.<uint8|int32|int64|uint64>)
    """,
    functions="""
        np.<exp|exp2|expm1|log|log2|log10|log1p|sin|cos|tan|tanh|sinh|cosh|cbrt>({array})
        np.<arcsin|arccos|arctan|arcsinh|arccosh|arctanh|radians|degrees|angle|sinc>({array})
        np.<arctan2|hypot|logaddexp|logaddexp2|power|float_power>({array}, {operand})
        ({array} ** {operand})
        special.<gamma|digamma|erfinv|ndtri|log_ndtr|erfcx|i0e|j1|exprel|dawsn>({array})
        special.<betaln|binom|rel_entr|kl_div|huber|boxcox>({array}, {operand})
    """,
    views="""
        {array}[{index}]
        {array}[{index}]
        {array}.<T|real|imag|copy()|ravel()|flatten()|squeeze()>
        {array}.reshape({reshaped})
        {array}.transpose({permutation})
        np.<swapaxes|moveaxis>({array}, {axis}, {axis})
        np.<flip|expand_dims>({array}, {axis})
        np.broadcast_to({array}, (2, *{it}.shape))
        {matrix}.diagonal(<|1|-1>)
        np.lib.stride_tricks.sliding_window_view({array}, <1|2|3>, {axis})
        np.<atleast_1d|atleast_2d|atleast_3d|rot90|fliplr|matrix_transpose>({array})
        {array}.<ravel|flatten|copy>("<F|K|A>")
    """,
    ordered=f"""
        np.{_ORDERED}.reduce({{array}}.real, {{axis}}<|, keepdims=True|, initial=3>)
        np.{_ORDERED}.accumulate({{array}}.real, {{axis}})
        np.repeat({{array}}, (np.arange({{it}}.size) * {{small}}) % 3)
        np.repeat({{array}}, {{positions}}, axis=0)
        np.repeat({{short}}, ({{alike}} > 0) * {{small}})
        np.<frexp|modf>({{array}})[<0|1>]
    """,
    reductions="""
        {array}.<sum|max|min|mean|any|all|prod>(axis={axes}<|, keepdims=True>)
        np.<sum|max|min|mean|var|std|ptp|count_nonzero>({array}, axis={axes}<|, keepdims=True>)
        np.<nansum|nanmax|nanmin|nanmean|nanvar|nanstd>({array}, axis={axes})
        {array}.<argmax|argmin>(axis={axis}<|, keepdims=True>)
        ({array} <-|/|*> {it}.<sum|max|min|mean>(axis={axes}, keepdims=True))
        {array}.sum(axis={axes}, <dtype={dtype}|where={mask}|initial=2>)
        np.<cumsum|cumprod>({array}<|, axis={axis}>)
        np.<add|maximum|minimum|logical_or|bitwise_xor>.<reduce|accumulate>({array}, {axis})
        np.linalg.norm({array}, axis={axis}<|, ord=1|, ord=np.inf>)
        np.<nanargmax|nanargmin|nancumsum>({array}, axis={axis})
        np.<max|min>({array}, axis={axes}, where={mask}, initial=<0|1>)
    """,
    indexing="""
        {array}[{mask}]
        {array}[{fancy}]
        {array}[{fancy}]
        np.take({array}, {positions}<|, axis=0|, mode="clip">)
        np.take({array}, np.fmod({positions}, 99)[: {it}.size], axis=0, mode="wrap")
        np.take_along_axis({array}, {it}.argmax(axis=-1, keepdims=True), -1)
        np.<nonzero|where>({array})[<0|-1>]
        np.flatnonzero({array})
        np.bincount({integers}.ravel() % 5, minlength=<0|7>)
        np.argwhere({array} > {operand})
        {array}[np.nonzero({mask})]
        np.searchsorted(<[-1, 0, 0, 2.5]|np.arange(5)>, {array}<|, "right">)
        np.interp({array}, [-2, 0, 4], [<1|{scalar}>, -1, 3])
        np.compress({short} > 0, {it})
        {array}.flat[<1:|::2|::-1>]
    """,
    building="""
        np.<concatenate|stack>([{array}, {alike}<|, {alike}>], axis={axis})
        np.<hstack|vstack|column_stack>(({array}, {alike}))
        np.roll({array}, {integer}<|, axis={axis}>)
        np.repeat({array}, <1|2|3><|, axis={axis}>)
        np.tile({array}, <2|(2, 1)|(1, 2)>)
        np.pad({array}, <1|2|(0, 1)|(2, 1)><|, mode="edge"|, mode="wrap"|, mode="reflect">)
        np.diff({array}<|, n=2>, axis={axis})
        np.<triu|tril|diag>({array}<|, 1|, -1>)
        np.<zeros_like|ones_like>({array}<|, dtype={dtype}>)
        np.full_like({array}, {scalar})
        np.<zeros|ones>({array}.shape<|, dtype={dtype}>)
        np.full({small}, {scalar})
        np.arange(<len({array})|{small}|1, len({array}), 2><|, dtype={dtype}>)
        np.linspace(0, <1|{small}>, len({array}))
        np.array([{scalar}, {scalar}<|, {scalar}>])
        np.<array_split|split>({array}, 2, axis={axis})[<0|1>]
        np.eye({small}<|, k=1>)
        np.block([[{array}, {alike}]<|, [{alike}, {it}]>])
        np.append({array}, {operand})
        np.meshgrid({short}, {short}<|, indexing="ij">)[<0|1>]
        np.<mgrid|ogrid>[:{small}, <0:3|-1:1:4j>][<0|1>]
        np.gradient({array}, axis={axis})
        np.fft.fftshift({array})
    """,
    editing="""
        np.delete({array}, {integer}<|, axis={axis}>)
        np.insert({array}, {integer}, {scalar}<|, axis={axis}>)
        np.ediff1d({array}<|, to_begin={scalar}|, {short}>)
        np.choose(np.fmod({integers}, 9), [{operand}, {operand}, 1], mode="<wrap|clip|raise>")
        np.ravel_multi_index((np.fmod({integers}, 9), {it} % 7), (5, {small}), mode="<wrap|clip>")
        np.unravel_index({integers} % 24, (2, 3, 4))[<0|1|2>]
        np.histogram({array}, <3|10|{small}|[-2, 0, 1, 5]><|, (-2, 3)|, (0, 2.5), True>)[<0|0|1>]
        np.histogram2d({short}, {alike}, {small}<|, [(-2, 3), (0, 1.5)]>)[0]
        np.delete({array}, {integers}<|, axis=0>)
        np.resize({array}, <{small}|(2, {small})>)
        np.<median|sort>({array}, axis={axis})
        np.unwrap({array}.real, axis={axis})
        np.triu_indices({small}, {integer})[<0|1>]
        np.vander({short}.real, <2|4>)
        np.polynomial.polynomial.polyval({array}.real, {short}[:3].real)
    """,
    products="""
        ({array} @ {factor})
        np.dot({array}, {factor})
        ({matrix} @ {it}.T)
        np.<outer|add.outer|subtract.outer>({short}, {short})
        np.einsum("<ij,ij-&gt;i|ij,ij-&gt;j|ij,ij-&gt;ji|ij,kj-&gt;ik>", {matrix}, {alike})
        np.einsum("<ij,ij-&gt;i|ij,kj-&gt;ki|ij,ij|ij,kl-&gt;i>", {matrix}, {alike}, optimize=True)
        np.einsum("<ij,kj,kl-&gt;il|ij,kj,kj-&gt;i>", {matrix}, {alike}, {it}, optimize=True)
    """,
    library="""
        np.sort({array}, axis={axis})
        np.argsort({array}, axis={axis}, kind="stable")
        np.<unique|median>({array})
        np.searchsorted(np.sort({short}), {array})
        np.fft.<fft|rfft>({array})
        np.convolve({short}, {short})
    """,
    objects="""
        box.weights
        ({array} if {condition} else {alike})
        [{array}, {alike}][<0|-1|{small} % 2>]
        sum([{array}, {alike}, {operand}])
        (lambda q, r=2: q * r)({array})
    """,
    breaks="opaque({array})",
)

SCALARS = _forms(
    arithmetic="""
        ({scalar} <+|-|*|/> {scalar})
        ({scalar} <+|-|*> {scalar})
        {array_name}[{element}]
        {array_name}[{element}]
        (-{scalar})
    """,
    numbers=f"""
        ({{scalar}} <//|%> {{scalar}})
        ({{scalar}} ** <2|3|-1|0.5|0>)
        ({{scalar}} {_COMPARE} {{scalar}})
        ({{integer}} <&|&bar;|^|*|//|%> {{integer}})
        ({{integer}} <&lt;&lt;|&gt;&gt;> <{{small}}|31|62|70>)
        <abs|int|float|bool|round|complex>({{scalar}})
        <min|max>({{scalar}}, {{scalar}}<|, {{scalar}}>)
        divmod({{scalar}}, {{scalar}})[<0|1>]
        ({{scalar}} <and|or> {{scalar}})
        ({{scalar}} if {{condition}} else {{scalar}})
        {{dtype}}({{scalar}})
        {{scalar}}.<real|imag|item()|conjugate()>
        math.<sqrt|floor|ceil|trunc|fabs|isnan|isinf|isfinite>({{scalar}})
        math.<copysign|fmod|gcd>({{scalar}}, {{scalar}})
        np.{_UNARY}({{scalar}})
        np.{_BINARY}({{scalar}}, {{scalar}})
    """,
    functions="""
        <math|np>.<exp|log|sin|cos|tanh|log1p>({scalar})
        math.<atan2|hypot|pow>({scalar}, {scalar})
        special.<gamma|digamma|erfinv>({scalar})
    """,
    views="""
        {array}.<size|ndim|shape[0]|shape[-1]>
        {array}[{element}]
    """,
    reductions="""
        {array}.<sum|max|min|mean|any|all|argmax|argmin|std>()
        <sum|max|min>({short})
        np.<count_nonzero|linalg.norm>({array})
    """,
    indexing="{array}[{mask}].<sum()|mean()|size|max()>",
    products="({short} @ {alike})",
    objects="""
        box.<total|count|mean|table["x"]|table.get("z", 0)>
        len(box.log)
        SCALE
        sum(q * {scalar} for q in <range({small})|{short}|(1, 2.5)>)
    """,
    containers="""
        len(<items|rows|rows[0]|lookup|members|queue>)
        <items|queue|rows[0]|rows[-1]>[<0|-1|{integer} % 3>]
        <sum|max|min>(<items|items[:3]|items[-2:]|queue|rows[0]|members>)
        lookup<[0]|.get({integer}, 1)>
        ({integer} in <items|lookup|members|queue>)
    """,
    breaks="opaque({scalar})",
)

CONDITIONS = [
    f"{{scalar}} {_COMPARE} {{scalar}}",
    f"{{array_name}}[{{element}}] {_COMPARE} <0|1|{{scalar}}>",
    "{integer} % <2|3> == <0|1>",
    "<|not >{scalar}",
    "({condition}) <and|or> ({condition})",
    "<-1|0> &lt; {scalar} &lt;= {scalar}",
    "({array} > {operand}).<any|all>()",
]

STATEMENTS = _forms(
    arithmetic="""
        {new} = {array}
        {new} = {array}
        {new} = {array}
        {new} = {scalar}
        {array_name} = {alike}
    """,
    writes=f"""
        {{array_name}} <+|-|*|/|//|%|&|^>= {{operand}}
        {{target}} = {{operand}}
        {{target}} = {{alike}}
        {{target}} <+|-|*>= {{operand}}
        {{target}} = {{it}} * {{scalar}} + {{alike}}
        np.{_EXACT}({{alike}}, {{operand}}, out={{target}})
        np.{_EXACT}({{target}}, {{operand}}, out={{it}}, where={{mask}})
        np.copyto({{target}}, {{operand}}<|, where={{mask}}|, casting="unsafe">)
        {{target}}.fill({{scalar}})
        {{target}}, {{twin}} = {{twin}}, {{it}}
        {{array_name}}, {{twin}} = {{twin}}, {{it}}
    """,
    elements="""
        {array_name}[{element}] <|+|-|*>= {scalar}
        {array_name}[{element}] = {it}[{element}] <+|-|*> {scalar}
        {array_name}[{element}] = {it}[{element}] <+|-|*> {it}[{element}]
        {scalar_name} <|+|-|*>= {scalar}
        {scalar_name} += {array_name}[{element}]
        {new} = {scalar}
    """,
    numbers="""
        {new} = {scalar}
        {scalar_name} <|+|-|*|/|//|%>= {scalar}
    """,
    indexing="""
        {array_name}[{mask}] <|+|*>= {scalar}
        {new} = {array_name} > {scalar}; {it}[{last}] = {it}[{last}] <*|+> {scalar}
        {new} = {array_name} > {scalar}; {it}[{last}] = {alike}[{last}]
        {array_name}[{fancy}] <|+|-|*>= {scalar}
        {new} = {array_name}.ndim and {positions}; {it}[{last}] <|+>= {alike}[{last}]
        np.<add|maximum|multiply|subtract|divide|fmod>.at({array_name}, {positions}, {scalar})
        np.<negative|invert|sign|floor|logical_not|sqrt>.at({array_name}, {positions})
        np.<add|subtract|minimum>.at({array_name}, <0|-1|slice(1, None)>, {scalar})
        np.fill_diagonal({array_name}, {scalar})
        np.putmask({array_name}, {mask}, {scalar})
        np.put_along_axis({array_name}, {it}.argmin(axis=0, keepdims=True), {scalar}, 0)
    """,
    library="""
        {array_name}.sort()
        {new} = rng.<random|standard_normal>(<|{array}.shape>)
        {new} = rng.integers(0, 5<|, 3>)
    """,
    objects="""
        box.<total|count|table["x"]> <|+>= {scalar}
        box.table["z"] = {scalar}
        box.weights <|+|*>= {array}
        box.log.append(<{scalar}|{array}|({integer}, {scalar})>)
        {new} = box.add({scalar})
        {new} = box.log.pop() if box.log else {scalar}
        {new} = np.array([q <+|*> {scalar} for q in <range({small})|{short}>])
        print({integer})
    """,
    containers="""
        <items|queue|rows[0]>.append(<{scalar}|items[0]>)
        <items|queue|rows[0]|rows[-1]>[<0|-1|{integer} % 3>] <|+>= <{scalar}|items[-1]>
        {new} = items.pop(<|0>) if items else {scalar}
        {new} = queue.<pop|popleft>() if queue else {scalar}
        items.<reverse()|sort()|insert(1, items[0])|extend(items[:2])>
        queue.<rotate()|appendleft(items[0])>
        items[0], items[-1] = items[-1], items[0]
        rows.<append(rows[0][:])|append(rows[0])|reverse()>
        lookup[{integer}] = <{scalar}|lookup.get(0, 1) + 1>
        {new} = lookup.<pop|setdefault>({integer}, {scalar})
        members.<add|discard>(int({integer}))
        {scalar_name} += <len(items)|items[0]|items[-1]|len(queue)|len(lookup)|rows[0][0]>
    """,
    breaks="opaque(None)",
)

LOOPS = [
    "for {counter} in range(<|1, >len({array_name})<| - 1>)",
    "for {counter} in range(<|1, >{array_name}.shape[-1]<| - 1>)",
    "for {counter} in range(len({array_name}) - 1, <-1|0>, -<1|2>)",
    "for {counter} in range({small}<|, {small} + 3|, 7, 2>)",
    "for {counter} in reversed(range({small}))",
    "for {new} in <{array_name}|{array}|reversed({array_name})|({scalar}, {scalar})>",
    "for {counter}, {new} in enumerate({array_name}<|, 1>)",
    "for {new}, {new} in zip({array_name}, {alike})",
]

DTYPES = {
    "float64": 12,
    "float32": 6,
    "int64": 6,
    "int32": 2,
    "uint8": 2,
    "bool_": 1.5,
    "complex128": 1,
    **dict.fromkeys("int8 int16 uint16 uint32 uint64 float16 complex64".split(), 0.6),
}

NUMBERS = "0 1 1 2 2 3 (-1) (-2) 5 7 0.5 1.5 2.0 (-0.25) 0.1 1.0 0.0 3.7".split()
ODD_NUMBERS = (
    "True False (-0.0) math.inf math.nan 1e300 1e-310 255 256 (-129) 2**31 (2**63-1) (-2**63) 2**62"
    " 2**64 (2**53+1) 1j (1.5-2j) np.float32(0.1) np.float64(2.5) np.int8(-128) np.uint8(200)"
    " np.int64(3) np.uint64(2**63) np.int32(7) np.True_ np.float16(1.5)"
).split()
