def print_table(rows: list[dict[str, str]]) -> None:
    """Prints Markdown with aligned columns. The first row's keys are the headings."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print()
