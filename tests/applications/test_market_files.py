import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refbn import InputError, InputNotice
from refbn.applications.forecast.candles import read_candles
from refbn.applications.forecast.news import read_headlines
from refbn.applications.order_book import read_books
from tests.formats.test_damage import damaged

FIRST, SECOND = "2024-01-30,10,1200.5,9,11,500", "2024-01-31,11,13,10,12,1600"
YAHOO = f"Date,Open,High,Low,Close,Volume\n{FIRST}\n{SECOND}\n"
BINANCE = (
    "1706572800000,10,1200.5,9,11,500,1,2,3,4,5,0\n1706659200000,11,13,10,12,1600,1,2,3,4,5,0\n"
)


def as_lists(c):
    return np.column_stack([c.open, c.high, c.low, c.close, c.volume]).tolist()


@pytest.mark.parametrize(
    "content",
    [
        YAHOO,
        YAHOO.replace(",", "\t").encode("utf-16"),
        YAHOO.replace(",", ";").replace("1200.5", "1.200,5").replace("1600", "1.600"),
        YAHOO.replace("1200.5", '"1,200.50"').replace("1600", "1.6K"),
        YAHOO.replace("Date", ""),
        YAHOO.replace("30,", "30,00:00:00,").replace("31,", "31,00:00:00,"),
        BINANCE,
        "open_time,open,high,low,close,volume,close_time,quote_volume,a,b,c,d\n" + BINANCE,
        "Date, Close/Last, Volume, Open, High, Low\n01/31/2024, $12, 1600, $11, $13, $10\n"
        "01/30/2024, $11, 500, $10, $1200.5, $9\n",
        "timestamp,1a. open,2a. high,3a. low,4a. close,5. volume\n" + f"{FIRST}\n{SECOND}",
        YAHOO.replace("Volume", "tick_volume,real_volume").replace("00\n", "00,0\n"),
        BINANCE.replace("\n", ",\n"),
        "<TICKER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>\n"
        "X,20240130,000000,10,1200.5,9,11,500\nX,20240131,000000,11,13,10,12,1600\n",
    ],
    ids=lambda content: repr(content)[:40],
)
def test_ways_to_export_two_candles(file, content):
    candles = read_candles(file(content))
    assert as_lists(candles) == [[10, 1200.5, 9, 11, 500], [11, 13, 10, 12, 1600]]
    assert candles.times.tolist() == np.array(["2024-01-30", "2024-01-31"], "M8[us]").tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("My prices\n\n" + YAHOO, "lines above the rows are skipped: 1, from line 1"),
        (
            YAHOO.replace("Date", "Price").replace("me\n", "me\nTicker" + ",7203.T" * 5 + "\n"),
            "1, from line 2",
        ),
        (YAHOO.replace("me\n", "me\n,USD,USD,USD,USD,shares\n"), "skipped: 1, from line 2"),
        (YAHOO.replace("500\n", "500\n2024-01-31,4:1 Stock Splits\n"), "skipped: 1, from line 3"),
        (YAHOO.replace("500\n", "500\nDate,Open,High,Low,Close,Volume\n"), "1, from line 3"),
        (YAHOO + "Total,21,1213.5,19,23,2100\n", "without a date are skipped: 1, from line 4"),
        (YAHOO + '"Downloaded from our site on 02-01-2024"\n', "skipped: 1, from line 4"),
        (
            BINANCE.replace(",0\n", ",0\nopen_time,open,high,low,close,volume,a,b,c,d,e,f\n"),
            "2, from line 2",
        ),
    ],
    ids=lambda content: repr(content)[-30:],
)
def test_other_lines_among_two_candles_are_counted(file, content, message):
    with pytest.warns(InputNotice, match=message):
        candles = read_candles(file(content))
    assert as_lists(candles) == [[10, 1200.5, 9, 11, 500], [11, 13, 10, 12, 1600]]


def test_one_decimal_mark_for_the_file(file):
    path = file("Date\tOpen\tHigh\tLow\tClose\tVolume\n2024-01-30" + "\t7,125" * 4 + "\t2.500")
    with pytest.warns(InputNotice, match="'7,125' is read as 7125; .* give --decimal comma"):
        assert as_lists(read_candles(path)) == [[7125] * 4 + [2.5]]
    assert as_lists(read_candles(path, decimal="comma")) == [[7.125] * 4 + [2500]]
    lakhs = YAHOO.replace("1600", '"1,23,45,678"')
    assert read_candles(file(lakhs)).volume.tolist() == [500, 12_345_678]
    with pytest.raises(InputError, match="line 3: the volume '1,6' is not a number with a decimal"):
        read_candles(file(YAHOO.replace(",9,", ",9.5,").replace("1600", '"1,6"')))


@pytest.mark.parametrize(
    ("days", "ahead"),
    [([1, 2, 3, 4, 5, 8, 9, 10, 11, 12], 15), ([4, 5, 8, 9, 10, 11], 12), (range(1, 13), 13)],
)
def test_the_next_candle_skips_a_weekend_if_the_others_do(file, days, ahead):
    rows = "".join(f"2024-01-{day:02},1,1,1,1\n" for day in days)
    candles = read_candles(file("date,open,high,low,close\n" + rows))
    assert candles.next_times()[-1] == np.datetime64(f"2024-01-{ahead}")


def test_missing_volumes_and_closed_days(file):
    with pytest.warns(InputNotice, match="skipped: 1, from line 4"):
        candles = read_candles(file(YAHOO.replace(",500", "") + "2024-02-01" + ",null" * 5))
    assert np.isnan(candles.volume).tolist() == [True, False]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("01-31", "01-30", "lines 2 and 3 repeat the time 2024-01-30"),
        (",9,", ",0,", "line 2: a price is zero or negative"),
        (",13,", ",,", "line 3: a price is missing"),
        (",13,", ",9,", "line 3: the high is below the low"),
        (",13,", ",abc,", "line 3: the high 'abc' is not a number"),
        (",13,", ",inf,", "not a number"),
        ("1200.5", "1,200.5", "line 2: 7 cells"),
        ("Volume", "Close", "several columns are called 'close'"),
        ("Close", "Shut", "expected a header with"),
        ("Date", "Ticker", "no column is called date"),
    ],
)
def test_bad_candles(file, old, new, message):
    with pytest.raises(InputError, match=f"input.txt: .*{message}"):
        read_candles(file(YAHOO.replace(old, new)))


def test_headlines(file):
    text = 'Date,Label,Top1,Top2\n2024-01-30,1,b\'It\\\'s "up"\',\n2024-01-31 09:30,0,"a,\nb",c\n'
    found = read_headlines(file(text))
    assert found.texts == ['It\'s "up"', "a, b", "c"]
    assert [str(time)[8:16] for time in found.known_from] == ["31T00:00", "31T09:30", "31T09:30"]


@pytest.mark.parametrize(
    ("text", "known"),
    [
        ("Time;Date;Title\n4:05 PM;2024-01-30;Up", "2024-01-30T16:05"),
        ("date,time,title\n2024-01-30,,Up", "2024-01-31T00:00"),
        ("date,time,title\n2024-01-30,2024-01-30 08:00,Up", "2024-01-30T08:00"),
        ("date,title\n2024-01-30T00:00:00+01:00,Up", "2024-01-30T23:00"),
        ("date,title\n2024-01-30T01:00:00+01:00,Up", "2024-01-30T00:00"),
        ('title,pubDate\nUp,"Wed, 31 Jan 2024 17:45:00 -0800"', "2024-02-01T01:45"),
    ],
)
def test_when_a_headline_is_known(file, text, known):
    assert str(read_headlines(file(text)).known_from[0])[:16] == known


def test_only_lobster_has_a_price_that_means_none(file):
    header = "asks[0].price,asks[0].amount,bids[0].price,bids[0].amount\n"
    assert read_books(file(header + "2e10,1,9999999999,1")).prices.tolist() == [[[2e10, 1e10 - 1]]]
    assert read_books(file("2e10;1;1,5;1;;\n")).prices.tolist() == [[[2e10, 1.5]]]


def test_lobster_and_tardis_agree(file):
    lobster = read_books(file("11,5,10,6,12,7,-9999999999,0\n"))
    names = [f"{s}[{i}].{p}" for i in (0, 1) for s in ("bids", "asks") for p in ("amount", "price")]
    tardis = read_books(file(f"symbol,timestamp,{','.join(names)}\nX,1,6,10,5,11,,,7,12\n"))
    for books in lobster, tardis:
        np.testing.assert_array_equal(books.prices, [[[11, 10], [12, np.nan]]])
        assert books.sizes.tolist() == [[[5, 6], [7, 0]]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("34200.1,1,161,18,5853300,1\n", "message file"),
        ("11,5,10,6\n11,5,10\n", "line 2: 3 cells"),
        ("10,5,11,6\n", "ask is mostly not above"),
        (YAHOO, "expected LOBSTER's"),
    ],
)
def test_bad_books(file, content, message):
    with pytest.raises(InputError, match=message):
        read_books(file(content))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "n", "start", "last_close"),
    [
        ("aapl_nasdaq.csv", 2518, "2010-03-01T00:00", 273.36),
        ("adabtc_binance_1m_noheader.csv", 10, "2021-11-27T00:00", 0.00002865),
        ("algousdt_binance_1m.csv.gz", 19_999, "2023-02-01T00:00", 0.2519),
        ("backtrader_1min.csv.gz", 30_889, "2006-01-02T09:01", 3838),
        ("btcusdt_binance_1h_header.csv", 743, "2023-03-01T00:00", 28465.36),
        ("djia_daily.csv", 1989, "2008-08-08T00:00", 17949.36914),
        ("orcl_yahoo_old.csv", 5036, "1995-01-03T00:00", 44.970001),
        ("spx_stooq.csv.gz", 32_881, "1900-05-01T00:00", 4410.13),
        ("spy_yfinance_multiheader.csv", 2535, "2015-01-02T00:00", 605.0399780273438),
    ],
)
@pytest.mark.filterwarnings("ignore:.*yfinance.*without prices are skipped. 2")
def test_real_candles(real, name, n, start, last_close):
    candles = read_candles(real / "market" / name)
    assert (len(candles.times), str(candles.times[0])[:16], candles.close[-1]) == (
        n,
        start,
        last_close,
    )


def test_real_books_and_headlines(real):
    with warnings.catch_warnings(action="ignore"):
        for name, shape in {
            "lobster_AAPL_orderbook_10.csv": (999, 10, 2),
            "lobster_MSFT_orderbook_50.csv.gz": (1000, 10, 2),
            "tardis_btcusdt_book5.csv": (10, 5, 2),
        }.items():
            assert read_books(real / "market" / name).prices.shape == shape
    texts = read_headlines(real / "market/djia_reddit_top3.csv").texts
    assert (len(texts), sum(text.startswith(("b'", 'b"')) for text in texts)) == (3 * 1989, 0)


@pytest.mark.parametrize(
    ("read", "content"),
    [
        (read_candles, YAHOO),
        (read_candles, BINANCE),
        (read_headlines, "date,title\n30/1/2024 9:30 PM,b'x'\n"),
        (read_books, "11,5,10,6\n12,5,10,6\n"),
        (
            read_books,
            "timestamp,asks[0].price,asks[0].amount,bids[0].price,bids[0].amount\n1,3,1,2,1",
        ),
    ],
)
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, read, content, data):
    path = tmp_path_factory.getbasetemp() / "market.csv"
    path.write_bytes(damaged(data, content.encode()))
    with warnings.catch_warnings(action="error"), suppress(InputError):
        warnings.simplefilter("ignore", InputNotice)
        assert read(path) is not None


def test_a_fault_in_a_book_is_given_its_line(file):
    with pytest.raises(InputError, match="line 1: the asks0price 'about 11' is not a number"):
        read_books(file("about 11,5,10,6\n12,5,10,6\n"))
    header = "symbol,asks[0].price,asks[0].amount,bids[0].price,bids[0].amount\n"
    with pytest.raises(InputError, match="line 4: there are several symbols, 'BTC', 'ETH'"):
        read_books(file(header + "BTC,2,1,1,1\nbtc,2,1,1,1\nETH,2,1,1,1\n"))


@pytest.mark.parametrize("clocks", [("5", "930"), ("500", "93000")])
def test_a_clock_that_lost_its_zeros(file, clocks):
    rows = "".join(f"20240102,{clock},1,2,1,2\n" for clock in clocks)
    times = read_candles(file("date,time,open,high,low,close\n" + rows)).times
    assert [f"{time:%H:%M}" for time in times.tolist()] == ["00:05", "09:30"]
