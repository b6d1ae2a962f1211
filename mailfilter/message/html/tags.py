"""Groups of HTML and SVG tags that text extraction treats alike."""

BLOCK_TAGS = frozenset(
    "address article aside blockquote center dd div dl dt fieldset figure footer form h1 h2 h3 h4 h5 h6 header hr "
    "li main nav ol p pre section table ul".split()
)
TABLE_PART_TAGS = frozenset("tr td th caption tbody thead tfoot".split())
# The start and the end of each of these elements are word boundaries.
WORD_SEPARATING_TAGS = (
    BLOCK_TAGS | TABLE_PART_TAGS | set("br option button textarea figcaption summary legend marquee svg text".split())
)
# Their content is never rendered, regardless of styles.
UNRENDERED_TAGS = frozenset("script style title template iframe noembed noframes datalist rp".split())
# They have no content and no end tag. <head> is included because mail often leaves it unclosed.
VOID_TAGS = frozenset("area base br col embed hr img input link meta param source track wbr head".split())
# An HTML parser reopens a clone of these in each new paragraph, until it reaches their end tag.
FORMATTING_TAGS = frozenset("a b big code em font i nobr s small strike strong tt u".split())
