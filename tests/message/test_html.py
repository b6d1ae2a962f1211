import random

import pytest

from mailfilter.message.html import visibility
from mailfilter.message.html.candidates import Candidates
from mailfilter.message.html.links import Anchor
from mailfilter.message.html.page import parse_page
from mailfilter.message.html.tree import build_tree
from mailfilter.message.parsing import MessageParser
from tests.message.builders import extract_part_text, make_html_part, make_message

HIDING_STYLES = [
    "display:none",
    "DISPLAY : NONE !important; display:block",
    "display:/* x */none",
    "visibility:hidden",
    "opacity:0",
    "font-size:0",
    "font-size:1px",
    "font-size:.01em",
    "font:0/0 a",
    "color:#fff",
    "color:#FEFEFE",
    "color:rgb(255, 255, 255)",
    "color:rgba(0,0,0,0)",
    "color:transparent",
    "color:#12345600",
    "color:navy;background:#000080",
    "max-height:0;overflow:hidden",
    "position:absolute;left:-9999px",
    "position:absolute;clip:rect(0,0,0,0)",
    "text-indent:-100em",
    "transform:scale(0)",
]


@pytest.mark.parametrize("css", HIDING_STYLES)
@pytest.mark.parametrize(
    "template",
    [
        '<div style="CSS">filler <b>more</b></div>lamps',
        '<style>p, .Note {CSS}</style><div class="a Note">filler</div>lamps',
        "<div id=x>filler</div>lamps<style><!-- div#x{CSS} --></style>",
        "<style>@media screen {body .x{CSS}}</style><p class=x>filler<p>lamps",
    ],
)
def test_css_hides_filler(template, css):
    assert extract_part_text(make_html_part(template.replace("CSS", css))) == "lamps"


@pytest.mark.parametrize(
    "html",
    [
        "<head><title>filler</title></head><template><p>filler</p></template>lamps<!-- filler",
        "<p hidden>filler<p>lamps",
        "<ul><li hidden>filler<li>lamps</ul>",
        "<table><tr><td><font color=white>filler<td>lamps</table>",
        "<body bgcolor=000000 text=#ffffff><font color=black>filler</font>lamps",
        "<div hidden><div>filler</div><p style='display:block'>filler</p></div>lamps",
        "<style>aside{display:none}</style><aside>filler</aside>lamps",
        "<style>.x{display:none}@media (max-width:9px){.x{color:red}}</style><p class=x>filler</p>lamps",
        # Common newsletter markup.
        "<span style='display:none;font-size:1px;mso-hide:all'>preview&zwnj;&nbsp;</span>lamps",
        "<!--[if mso]><table><tr><td>copy<![endif]--><!--[if !mso]><!--><p>lamps</p><!--<![endif]-->",
        "<![if !vml]>lamps<![endif]>",
        "<table><td style='font-size:0'><div style='display:inline-block;font:bold 14px/20px Arial'>lamps",
        "<div style='font-size:0'><font size=2>lamps",
        "<style>.wrap td p{font-size:15px}</style><div style='font-size:0'><p>lamps",
        "<div style='visibility:hidden'>filler<b style='visibility:visible'>lamps",
        "<table bgcolor='#111'><tr><td style='color:#fff'>lamps",
        "<font><table><tr><td bgcolor=navy></font></div><font color=white>lamps",
        "<table><td background=night.jpg><font color=white>lamps",
        "<div style='background:linear-gradient(red,blue);color:transparent'>lamps",
        "<html style='background:#000'><body style='color:#fff'>lamps",
        "<style>body{background:#000}</style><p style='color:#fff'>lamps",
        "<style>body{color:#eee}</style><div style='background:#000'>lamps",
        "<style>td[class=dark]{background:#000}</style><table><td class=dark style='color:#fff'>lamps",
        "<style>*{background:#000}</style><p style='color:#fff'>lamps",
        "<style>@media (max-width:600px){.wide{display:none}}</style><p class=wide>lamps",
        "<style>[owa] .x, .y .x, p.x, .x:hover{display:none}</style><div class=x>lamps",
        "<style>.footer p{color:#fff}</style><p>lamps",
        # Markup that appears to hide text but does not.
        "<style>.x{display:block!important}</style><p class=x style='display:none'>lamps",
        "<p color=white>lamps",
        "<div bgcolor=black>lamps",
        "<td style='display:none'>lamps",
        "<p style='left:-9999px;height:0'>lamps",
        "<font color=white><a href=x>lamps</a></font>",
        "<noscript><p>lamps</p></noscript>",
        "<xml>lamps",
        # Markup inside a word.
        "l<b></b>a<nosuch x='>'>m<!-- -->&#112;<wbr>&#x73",
        "la<span style='font-size:0'>xx</span>m<div hidden>xx</div>ps",
        "la</div>m</td>p<tr>s",
        "la<div style='display:inline'>mp</div>s",
        "la&shy;m&#8203;p\0s",
    ],
)
def test_only_visible_text_is_extracted(html):
    assert extract_part_text(make_html_part(html)) == "lamps"


@pytest.mark.parametrize(
    "html",
    [
        "one<br/>two",
        "one</p>two",
        "<table><td>one<td>two",
        "<a style='display:block'>one</a>two",
        "one<font color=white>x</font>two",
        "one&nbsp;two",
    ],
)
def test_visually_separated_words_stay_separate(html):
    assert extract_part_text(make_html_part(html)) == "one two"


@pytest.mark.parametrize(("repeat_count", "expected_marker"), [(10, False), (200, True)])
def test_hidden_text_longer_than_preview_adds_marker(repeat_count, expected_marker):
    markup = (
        MessageParser(
            make_message(make_html_part(f"<p hidden>{'filler ' * repeat_count}</p><a href=//shop.example>go</a>"))
        )
        .parse_content()
        .markup
    )
    assert ("hiddentext" in markup, "shop.example" in markup) == (expected_marker, True)


def parse_html(html):
    return parse_page(html, 150_000)


def extract_text(html):
    return " ".join(parse_html(html).text.split())


@pytest.mark.parametrize(
    "html",
    [
        "<span style='unicode-bidi:bidi-override;direction:rtl'>spmal</span>",
        "<style>.x{direction:rtl;unicode-bidi:isolate-override}</style>l<b class=x>pma</b>s",
        "<bdo dir=rtl>spmal</bdo>",
        "<p dir=RTL><bdo>spmal</bdo>",
        "<bdo dir=rtl>s<b>p<i>m</i></b>al</bdo>",
        "<bdo dir=rtl>sp<span hidden>xx</span>m<i style='font-size:0'>y</i>al</bdo>",
        "<bdo dir=rtl>s<bdo dir=ltr>a<b>mp</b></bdo>l</bdo>",
        # Markup that does not reverse letters.
        "<p dir=rtl>lamps",
        "<bdo dir=ltr>lamps</bdo>",
        "<span style='direction:rtl;unicode-bidi:embed'>lamps</span>",
        "<div style='direction:rtl;unicode-bidi:bidi-override'><p>lamps</p></div>",
    ],
)
def test_text_is_extracted_in_display_order(html):
    assert extract_text(html) == "lamps"


def test_bidi_override_does_not_reverse_hebrew():
    assert extract_text("<bdo dir=rtl>מנורה</bdo>") == "מנורה"


@pytest.mark.parametrize(
    "html",
    [
        "<div style='height:0px;overflow-y:hidden'>filler</div>lamps",
        "<div style='height:0;overflow:auto'>filler</div>lamps",
        "<style>.flat{max-height:0}</style><div class=flat style='overflow:clip'>filler</div>lamps",
        "<style>.flat{max-height:0;overflow:hidden}</style><div class=flat style='max-height:none'>lamps",
        "<div style='line-height:0;min-height:0;overflow:hidden'>lamps",
        "<!--[if gte mso 9]><xml><o:x>96</o:x></xml><div style='display:none'><![endif]-->lamps",
        "<!--[if mso]><style>p{display:none}</style><![endif]--><p>lamps",
        "<div style='color:#fff'><div style='background:#000'>lamps<p style='background:#fff'>filler",
        "<div style='visibility:hidden'><p>filler</p></div>lamps",
        "<b style='/*'></b><p style='display:none'>filler</p>lamps",
        "<frameset>lamps",
    ],
)
def test_hidden_elements_and_comments_hide_only_their_own_text(html):
    assert extract_text(html) == "lamps"


def test_svg_text_and_links_are_extracted():
    page = parse_html(
        '<?xml version="1.0"?><svg xmlns="http://www.w3.org/2000/svg"><title/><desc>filler</desc>'
        '<script><![CDATA[ if (a<b) go() ]]></script><text opacity="0">filler</text><text>new</text>'
        '<a xlink:href="https://a.example/"><text>la<tspan>mp</tspan><![CDATA[s]]></text></a>'
        '<a href="https://b.example/"><rect width="9" height="9"/></a></svg>'
    )
    assert page.text.split() == ["new", "lamps"]
    assert page.anchors == [Anchor("https://a.example/", "lamps"), Anchor("https://b.example/", "")]


def test_anchors_include_only_clickable_links():
    page = parse_html(
        "<a href=' //a.example '>bank<i hidden>x</i>.<b>example</b></a><a href=//b.example><img src=i></a>"
        "<a href=//c.example hidden>x</a><a href=//d.example></a><a href=#top>up</a><form action=//e.example>"
    )
    assert page.anchors == [Anchor("//a.example", "bank.example"), Anchor("//b.example", ""), Anchor("//e.example", "")]


@pytest.mark.parametrize(
    "padding", ["<a href=//good.example/{}>a long harmless label</a>", "<a href=//h{}.example>.</a>"]
)
def test_padding_links_do_not_displace_prominent_link(padding):
    links = [padding.format(number) for number in range(400)]
    links[200] = "<a href=//lure.example>sign in</a>"
    anchors = parse_html("".join(links)).anchors
    assert len(anchors) == 50
    assert Anchor("//lure.example", "sign in") in anchors


@pytest.mark.parametrize(
    ("html", "has_image", "has_password_field"),
    [
        ("<img src=x><input>", True, False),
        ("<img src=x width=1 height=1><input type=PassWord>", False, True),
        ("<img src=x hidden><p style='visibility:hidden'><img src=y>", False, False),
    ],
)
def test_visible_images_and_password_fields_are_detected(html, has_image, has_password_field):
    assert (parse_html(html).has_visible_image, parse_html(html).has_password_field) == (has_image, has_password_field)


@pytest.mark.parametrize("start_tags", ["<div>", "<b>", "<table><tr><td>", "<span style='color:red'>"])
@pytest.mark.parametrize("depth", [130, 505, 3000])
def test_nesting_depth_does_not_affect_text(start_tags, depth):
    content = "<p hidden>filler <b>more</b></p>la<i style='font-size:0'>x</i>mps<p style='color:#fff'>filler</p>"
    assert extract_text(start_tags * depth + content + "here") == "lamps here"
    assert extract_text(f"<section hidden>{start_tags * depth}filler") == ""


def test_formatting_element_cloning_is_bounded():
    root = build_tree("<p>" + "".join(f"<b id={number}>" for number in range(20)) + "<p>x" * 1000).root
    assert len(root.select("b")) == 20


def test_text_beyond_tag_limit_is_extracted():
    assert parse_page("<p hidden>filler</p>" + "<br>" * 50 + "<p>lamps &amp; more", 20).text.split() == [
        "lamps",
        "&",
        "more",
    ]


def test_candidates_include_every_element_that_affects_text(monkeypatch):
    """Visiting only the candidates yields the same text as visiting every element."""
    styles = [
        *HIDING_STYLES,
        "color:#000",
        "background:#000",
        "background:#fff",
        "font-size:14px",
        "visibility:visible",
        "",
    ]
    rng = random.Random(1)
    pages = []
    for _ in range(300):
        html = f"<style>.a{{{rng.choice(styles)}}}</style>"
        for number in range(8):
            start_tag = f"<div class={rng.choice('abc')} style='{rng.choice(styles + [''] * 20)}'>"
            html += f"{start_tag} w{number} " + "</div>" * rng.randrange(3)
        pages.append(html)
    candidate_texts = list(map(extract_text, pages))
    monkeypatch.setattr(
        visibility, "find_candidates", lambda root, *_: Candidates([], root.select("*"), root.select("*"), True)
    )
    assert candidate_texts == list(map(extract_text, pages))


def test_random_markup_parses_without_error():
    fragments = (
        "< > </ <a <b <p <td <table> <svg> <style> </style> { } . # ; : ' \" = \0 \ud800 class style color rgb( 1 ²"
    )
    fragments = [*fragments.split(" "), " ", "<html hidden>", "<frameset>", "<bdo dir=rtl>", "{opacity:0}", "<style>.é"]
    rng = random.Random(2)
    for _ in range(1000):
        assert isinstance(parse_html("".join(rng.choices(fragments, k=30))).text, str)


def test_blocks_are_joined_with_block_separator():
    assert parse_page("<table><tr><td>o<b>n</b>e<tr><td>two<br>three</table>", 99, "|").text == "one|two|three"
